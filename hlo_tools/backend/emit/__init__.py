"""What a fusion computes at one point, as loop IR: the same for every target and every schedule."""
