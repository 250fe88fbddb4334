"""The ways to reduce a tile, each for the devices that it suits."""
