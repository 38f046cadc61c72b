"""Model providers: clients, endpoints, prices, rate limits and error classification."""
