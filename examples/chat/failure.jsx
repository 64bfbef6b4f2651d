import { useWords } from "./words.js";

/** Says that an action did not get through, and why. A request that got no response has no `status`. */
export function Failure({ action, status = "offline", children }) {
  const { failed, because } = useWords();
  return (
    <p className="failure" role="alert">
      {failed[action]} {because[status] ?? because.other} {children}
    </p>
  );
}
