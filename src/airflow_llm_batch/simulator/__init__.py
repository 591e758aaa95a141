"""S3, Bedrock and SageMaker on loopback, for tests and rehearsals. Start from `simulator.api`."""
