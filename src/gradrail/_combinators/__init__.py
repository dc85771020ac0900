"""The stages that route, hold back or store what other stages compute."""
