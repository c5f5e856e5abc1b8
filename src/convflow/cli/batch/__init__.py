"""`convflow batch`: one model on many files, with results that outlast a kill."""
