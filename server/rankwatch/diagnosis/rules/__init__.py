"""One file for each kind of verdict, with one function: `check(situation)`."""
