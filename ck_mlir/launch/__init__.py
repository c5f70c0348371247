"""From a call's arguments to launches on a device."""
