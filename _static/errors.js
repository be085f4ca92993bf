// Puts the troubleshooting entry for a pasted error first in the search results.
//
// Sphinx wants every word of a query on one page, and a pasted error has words that no page has:
// paths, and the user's own names. So this asks the reverse: is an entry's message in the query?
// sphinxext/site/errors.py supplies TROUBLESHOOTING. A message is a list of parts that must come in
// that order, with anything between them.

// A search box drops line breaks or turns them into spaces, and compilers vary their quotes.
const squeeze = (text) => text.toLowerCase().replace(/[\s'"`‘’]/g, "");
const wordsOf = (text) => text.toLowerCase().match(/[a-z_]{3,}/g) ?? [];

// Returns 0 for no match. A whole message beats a piece of one. Among whole ones, a heading beats
// another wording, a longer one a shorter, and a later one an earlier, since a cause comes last.
function scoreMessage(parts, query, isHeading) {
  const squeezed = parts.map(squeeze);
  let from = 0;
  const isWhole = squeezed.every((part) => {
    const at = query.squeezed.indexOf(part, from);
    from = at + part.length;
    return at >= 0;
  });
  if (isWhole) {
    return (isHeading ? 2000 : 1000) + squeezed.join("").length + from / query.squeezed.length;
  }
  if (query.squeezed.length >= 12 && squeezed.some((part) => part.includes(query.squeezed))) {
    return 500;
  }
  // Another release may word the message a little differently.
  const words = wordsOf(parts.join(" "));
  const found = words.filter((word) => query.words.has(word)).length;
  return found >= 4 && found >= 0.8 * words.length ? found : 0;
}

function findEntries(text) {
  const query = { squeezed: squeeze(text), words: new Set(wordsOf(text)) };
  const all = TROUBLESHOOTING.entries.flatMap((entry) =>
    entry.messages.map((parts, i) => {
      return { entry, text: squeeze(parts.join("")), score: scoreMessage(parts, query, i === 0) };
    }),
  );
  // A message that is only alike may need another fix, so it is offered only if none is whole. And
  // a whole one gives way to another that says the same and more.
  const whole = all.filter(({ score }) => score >= 1000);
  const found = whole.length ? whole : all.filter(({ score }) => score > 0);
  for (const general of whole) {
    const exact = whole.find(({ text }) => text !== general.text && text.includes(general.text));
    if (exact) exact.score = Math.max(exact.score, general.score + 1);
  }
  found.sort((a, b) => b.score - a.score);
  const entries = [...new Set(found.map(({ entry }) => entry))].slice(0, 5);
  return entries.map((entry) => [found.find((each) => each.entry === entry).score, entry]);
}

// This listener comes before that of Sphinx's searchtools.js, which starts the search.
document.addEventListener("DOMContentLoaded", () => {
  const performSearch = Search._performSearch;
  Search._performSearch = (query, searchTerms, excludedTerms, highlightTerms, ...rest) => {
    const { page } = TROUBLESHOOTING;
    const found = findEntries(new URLSearchParams(location.hash.slice(1)).get("text") ?? query);
    const first = found.map(([score, { title, anchor, advice }]) => {
      return [page, `Troubleshooting > ${title}`, `#${anchor}`, advice, score, page, "title"];
    });
    const others = performSearch(query, searchTerms, excludedTerms, highlightTerms, ...rest).filter(
      ([name, , anchor]) => !first.some((result) => name === page && result[2] === anchor),
    );
    // A term of the glossary leads to the lesson that teaches it, before its one-line definition.
    const lesson = LESSONS.get(query.trim().toLowerCase());
    if (lesson) {
      const title = Search._index.titles[Search._index.docnames.indexOf(lesson)];
      const rest = others.filter(([name, , anchor]) => name !== lesson || anchor);
      return [...rest, [lesson, title, "", null, 0, lesson, "title"]];
    }
    if (found.length) {
      // Otherwise every word of the error is marked on the page that opens.
      highlightTerms.clear();
      localStorage.removeItem("sphinx_highlight_terms");
    }
    if (!found.length && !others.length) {
      const advice = "No entry has this message. If it is an error, look for its symptom there.";
      return [[page, "Troubleshooting", "", advice, 0, page, "title"]];
    }
    return [...others, ...first.reverse()]; // Sphinx shows the last result first
  };
});
