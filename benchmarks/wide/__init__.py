"""Every part, reader and command, on inputs that nothing was tuned on."""
