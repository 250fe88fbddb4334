"""What crosses the network: schemas and body codecs."""
