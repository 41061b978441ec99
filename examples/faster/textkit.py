"""Three questions about a list of words. The answers are right, but slow."""


def distinct(words):
    """Each word once, in order of first appearance."""
    seen = []
    for word in words:
        if word not in seen:
            seen.append(word)
    return seen


def commonest(words, count):
    """The `count` commonest words, as [word, times]. Ties are in alphabetical order."""
    counted = [[word, words.count(word)] for word in distinct(words)]
    return sorted(counted, key=lambda pair: (-pair[1], pair[0]))[:count]


def anagrams(words):
    """For each distinct word that has an anagram among the others: those others, in alphabetical order."""
    unique, found = distinct(words), {}
    for word in unique:
        letters = sorted(word)
        if others := sorted(other for other in unique if other != word and sorted(other) == letters):
            found[word] = others
    return found
