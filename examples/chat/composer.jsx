import { useState } from "react";
import { Failure } from "./failure.jsx";
import { toPart } from "./files.js";
import { useWords } from "./words.js";

const Icon = ({ path }) => <svg viewBox="0 0 24 24" aria-hidden="true"><path d={path} /></svg>;

export function Composer({ canSend, onSend }) {
  const words = useWords();
  const [text, setText] = useState("");
  const [files, setFiles] = useState([]);
  const [isUnreadable, setUnreadable] = useState(false);
  const isReady = canSend && (text.trim() !== "" || files.length > 0);

  function submit(event) {
    event.preventDefault();
    if (!isReady) return;
    onSend([...files, ...(text.trim() ? [{ type: "text", text }] : [])]);
    setText("");
    setFiles([]);
  }

  function onKeyDown(event) {
    // While a Chinese input method is open, Enter picks the characters. Safari tells that only by the code 229.
    const isComposing = event.nativeEvent.isComposing || event.keyCode === 229;
    if (event.key === "Enter" && !event.shiftKey && !isComposing) submit(event);
  }

  async function attach({ target }) {
    const chosen = await Promise.all([...target.files].map(toPart)).catch(() => null);
    setUnreadable(!chosen);
    setFiles((files) => [...files, ...(chosen ?? [])]);
    target.value = "";
  }

  return (
    <form onSubmit={submit}>
      {isUnreadable && <Failure action="attach" status="other" />}
      {files.map((file, place) => (
        <button key={place} type="button" className="file" title={words.remove} onClick={() => setFiles(files.toSpliced(place, 1))}>
          {file.filename} ×
        </button>
      ))}
      <div className="box">
        <label className="round" title={words.attach}>
          <Icon path="M12 5v14M5 12h14" />
          <input type="file" aria-label={words.attach} accept="image/jpeg,image/png,image/gif,image/webp,.pdf,.txt" multiple onChange={attach} />
        </label>
        <textarea
          rows={1}
          aria-label={words.message}
          placeholder={words.placeholder}
          enterKeyHint="send"
          value={text}
          onChange={(event) => setText(event.target.value)}
          onKeyDown={onKeyDown}
        />
        <button className="round primary" aria-label={words.send} disabled={!isReady}>
          <Icon path="M12 19V5M6 11l6-6 6 6" />
        </button>
      </div>
    </form>
  );
}
