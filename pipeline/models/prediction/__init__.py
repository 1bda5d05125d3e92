"""A saved model applied to new bags: to predict, to embed, or to calibrate it on them."""
