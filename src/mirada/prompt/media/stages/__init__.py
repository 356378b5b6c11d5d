"""The five stages of a media item. Each reads only what the stages before it gave.

1. **Open** (`content.py`) fetches the item's file, or finds it on disk.
2. **Probe** (`readers.py`) reads its size, frame times or length, and decodes as little as it can for that.
3. **Plan** (`planning.py`) asks the family's layout for a size, frames and tokens, within the request's budget.
4. **Decode** (`readers.py`) gives the pictures and samples that the plan names.
5. **Cut** (`cutting.py`) has the layout resize those and cut them into the encoder's units, which are then hashed.

`open_input` runs the first two, and `RawItem` the others. If decoding contradicts the probe, it raises `ProbeChanged`.
No stage catches that: `PlannedPrompt` does, and plans the whole prompt again.
"""
