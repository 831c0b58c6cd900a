"""An example project with two weeks of scripted runs."""
