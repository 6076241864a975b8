"""An experiment becomes the text of a bash script. Nothing here runs a command."""
