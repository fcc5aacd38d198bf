"""Running on several devices: their threads, the collectives between them, and transports to other processes."""
