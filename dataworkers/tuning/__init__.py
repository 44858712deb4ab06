"""Measures a running loader, to choose its worker count and to say why it is slow."""
