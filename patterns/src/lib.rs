//! The rule language, guards, rule checker and rule library of tensmith.
