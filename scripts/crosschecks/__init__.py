"""What the cross-check runs when it is given no candidate."""
