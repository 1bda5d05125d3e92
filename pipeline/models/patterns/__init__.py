"""The runs of `explore` and `select`, which tell kinds of tile apart in stored features."""
