"""Running a plan: the schedule, queues, buffers and threads, here or on a cluster."""
