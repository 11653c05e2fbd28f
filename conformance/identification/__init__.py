"""`sinkspec identify`: finds the convention of a port from its signature and from probes."""
