"""Steps, stamps, the scheduler and job queues, independent of speech."""
