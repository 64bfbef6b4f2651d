const LONGEST_SIDE = 1600;

/** A chosen file as a part of a message. */
export async function toPart(file) {
  const blob = file.type.startsWith("image/") ? await shrunk(file) : file;
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
  return { type: "file", mediaType: blob.type, filename: file.name, url };
}

/** A phone's photograph has megabytes, which would be downloaded again each time that the chat is opened. */
async function shrunk(file) {
  const picture = await createImageBitmap(file);
  const scale = LONGEST_SIDE / Math.max(picture.width, picture.height);
  if (scale >= 1) return file;
  const canvas = new OffscreenCanvas(Math.ceil(picture.width * scale), Math.ceil(picture.height * scale));
  const context = canvas.getContext("2d");
  // JPEG has no transparency, and would show it as black.
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.85 });
}
