"""The measurements behind `fp4kit bench`. Progress goes to the `fp4kit.bench` logger."""
