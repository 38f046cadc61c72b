"""The services that a worker shares between its tasks (`Runtime`), and its view of one task (`RunningTask`)."""
