"""The HTML report of one case: its prediction, burden, dot plots and time course."""
