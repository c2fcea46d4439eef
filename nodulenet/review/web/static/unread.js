// The worklist's sort and filters, which the viewer follows too.
const KEY = "worklist";

export const remembered = {
  get: () => JSON.parse(localStorage.getItem(KEY)),
  set: (choices) => localStorage.setItem(KEY, JSON.stringify(choices)),
};

// The first unread scan of the worklist that comes after the one named `after`, going round.
export function nextUnread(rows, after) {
  const listed = Cohort.chosen(rows, { ...remembered.get(), unread: false });
  const place = listed.findIndex((row) => row.id === after);
  const inTurn = [...listed.slice(place + 1), ...listed.slice(0, Math.max(place, 0))];
  return inTurn.find((row) => row.link && Cohort.isUnread(row));
}
