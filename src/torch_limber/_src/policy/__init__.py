"""What to compile, when, and with how much room to spare. Nothing here compiles or runs anything."""
