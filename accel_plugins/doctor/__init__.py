"""What ``accel-plugins doctor`` finds out, and how it shows that."""
