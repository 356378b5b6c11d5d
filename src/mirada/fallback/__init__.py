"""Runs a model that has no native family, with the code that transformers has for it.

transformers' processor makes each prompt (`processor`, `layout`, `builder`), and its modules encode the media (`model`,
`weights`, `kernels`). What computes the text is chosen at load, by comparing logits with transformers' (`proof`):

- Mirada's own decoder (`native`), under the usual runner, if the language model is one that Mirada has;
- or else transformers' language model with its own cache (`stepping`), under a runner of its own (`runner`).
"""
