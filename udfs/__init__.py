"""Applications for Sphere, written on its public API."""
