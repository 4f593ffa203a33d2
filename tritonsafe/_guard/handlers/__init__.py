"""What a guarded call of torch does when it fails, with one module for each kind of fault."""
