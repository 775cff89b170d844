// Adding a call's counts to a recorder.
