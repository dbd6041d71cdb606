"""Arrays in, arrays out: block -> summary -> merge -> model -> scores and errors."""
