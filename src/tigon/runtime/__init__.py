"""What all ops share: device limits, dispatch, launches, argument checks and Triton functions."""
