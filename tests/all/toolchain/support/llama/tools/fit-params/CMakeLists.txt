# ../server makes it.
