"""Protocols: a coordinator half and a party half that exchange messages and do no I/O."""
