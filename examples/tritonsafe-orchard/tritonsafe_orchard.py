from tritonsafe_plugins import ultralytics

plugin = ultralytics.plugin.for_fork("orchard")
