"""What the Bedrock and SageMaker back ends share."""
