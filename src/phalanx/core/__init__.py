"""What every layer shares: errors, settings, random streams, messages and party memory."""
