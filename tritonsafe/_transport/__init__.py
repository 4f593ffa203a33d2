"""Getting a loader's tensors between processes when shared memory or descriptors are short.

torch puts each storage in a file in /dev/shm, and both processes keep a descriptor for it. That
goes on while there is room. After that the sender uses a memfd, which /dev/shm's size does not
limit, or puts the bytes in the message. A receiver that is short of descriptors keeps a copy.

All of this is done to storages, so views and tensor subclasses are rebuilt by torch's own code.
A storage that the program itself has shared is never copied, and no limit is raised.
"""

from tritonsafe._dispatch.switch import Switch

transport = Switch("the repair of a loader's shared memory and descriptors")
