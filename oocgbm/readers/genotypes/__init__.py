"""Readers of genotypes, in which a sample is a row and a variant is a column of allele counts.

Start at `cohort`, which joins the files of several chromosomes into one table. Each format has a module that returns a
`GenotypeFile`. `variants` and `samples` describe the columns and rows. `alleles` and `strands` match a later cohort to
the training data.
"""
