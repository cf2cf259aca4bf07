"""Tables, figures and the HTML page, made from a run or comparison folder alone."""
