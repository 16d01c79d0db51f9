"""Matrix products, their epilogues, and the choice of a kernel for each."""
