"""Decides what a stage runs: its program, its segments, and the task for each segment.

Nothing here does I/O or uses trio. A planner says what it needs to know, such as the files that a
pattern names or the first bytes of an input, and its caller finds that out. sphered does so through
Sector and the SPE hosts, and `sphere try` through a mount, so both arrive at the same tasks.

Other packages may use all three modules:

- `program.ProgramPlanner` turns a stage's keys into a `Task` and the files that go with it.
- `stage.StagePlanner` cuts the stage's inputs into segments, and `stage.SurveyPlanner` settles the
  cuts that depend on all the bytes before them.
- `segments` has `PlannedSegment`, whose `task` method gives what a runner is sent.
"""
