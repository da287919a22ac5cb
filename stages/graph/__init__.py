"""Understanding and editing a graph, for the stages that rewrite one."""
