"""Back ends: modules that satisfy `interface.Backend`. Each is imported only when a device needs it."""
