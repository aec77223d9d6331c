//! An optimizing compiler for tensor programs.
