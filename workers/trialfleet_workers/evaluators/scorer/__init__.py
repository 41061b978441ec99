"""`[scorer]`: a second sandbox that alone has the answers, and alone gives an evaluation's metrics."""
