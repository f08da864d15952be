"""The tensor class, and the way from an operator call to a call on the tape."""
