// Choosing among the replicas of an expert.
