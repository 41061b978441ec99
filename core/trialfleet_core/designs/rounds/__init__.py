"""The rounds design: replicates of arms that each pick a batch in every round."""
