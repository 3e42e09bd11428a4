"""From a graph to one program per cohort: choose one order, generate each program, order its launches."""
